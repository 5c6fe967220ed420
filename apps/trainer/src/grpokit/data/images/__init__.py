"""Images in prompts: from a row to messages that hold pictures, and from those to the model's inputs."""
