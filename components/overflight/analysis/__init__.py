"""Analysis of a prediction: instances, flood states, image verdicts and OOD distance."""
