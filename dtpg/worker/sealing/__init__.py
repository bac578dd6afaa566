"""Where payloads enter and leave a worker. All else in it sees only plain ones."""
