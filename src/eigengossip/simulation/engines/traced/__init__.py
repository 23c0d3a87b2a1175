"""Any algorithm on a linear model, in one pass over its state for each round.

Each round, the algorithm's own ``step`` runs on tracers that only record it (`tape`). The
record is cut into phases around its products with W (`layout`) and compiled (`codegen`). Rounds
that differ in their numbers alone share that code.
"""
