"""Pictures and recordings, decoded from the files that people save."""
