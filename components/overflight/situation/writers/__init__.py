"""Writers for the output files of a situation."""
