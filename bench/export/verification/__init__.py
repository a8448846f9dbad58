"""`verify`: checks each figure of stored experiments again, and says what it could not check."""
