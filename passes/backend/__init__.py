"""The interface that a target implements, and the helpers that its emitters share."""
