"""Links and sites as files list them, before they are a network."""
