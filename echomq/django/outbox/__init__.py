"""The outbox's table. It is an installed app of its own, so that only its users migrate."""
