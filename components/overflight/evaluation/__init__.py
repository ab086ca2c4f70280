"""Model evaluation, the training report, the promotion rule, the label audit and active learning."""
