"""What any rule can be composed with."""
