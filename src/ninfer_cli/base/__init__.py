"""What every layer shares: errors, files, JSON, memory, progress and image inputs."""
