"""Images and labels, from a download, a user's folder or memory."""
