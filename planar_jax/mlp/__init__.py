"""The planar regression paper's method: a network from two points in every view to a distance.

Section, table and equation numbers in this package are the paper's.

- `pairs`: the examples (section 2.3) and their division into folds (section 3.1).
- `network`: the multi-layer perceptron (section 2.2, equations 3 and 4) and its ensemble.
- `training`: the loss (equation 5), the optimiser (Table 2) and one fold's train step.
- `kfold`: that step vectorised over the folds of the cross-validation (section 3.1).
- `scaling`: input and output normalisation, which the paper does not describe.
"""
