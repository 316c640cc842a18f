"""List and download repositories on Hugging Face or ModelScope."""
