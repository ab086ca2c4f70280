"""Visual question answering (VQA): parsing a question, and answering it from a mask or with a VQA model."""
