"""Models by name, and downloads from the Hugging Face Hub."""
