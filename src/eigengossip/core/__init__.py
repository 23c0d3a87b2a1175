"""What every layer computes with: array types, random draws, limits and SIMD."""
