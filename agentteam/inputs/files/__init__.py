"""Files, folders and images: reading them safely, storing them and writing them back."""
