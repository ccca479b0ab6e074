"""Images and video, from their sources to what the vision tower takes."""
