"""What the compiler knows about float ops, apart from any target."""
