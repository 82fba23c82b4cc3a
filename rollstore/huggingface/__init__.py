"""Episodes in the shapes that Hugging Face's `datasets`, chat templates and trainers take."""
