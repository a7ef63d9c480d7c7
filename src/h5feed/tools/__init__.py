"""The work behind the commands. Nothing here prints."""
