"""The images in a chat: reading them, and placing them in the prompt."""
