"""Private. Pictures and sounds, from people's files to an encoder's inputs and their place in a prompt."""
