"""The passes that choose a scheme for each op that the user left to jitquant."""
