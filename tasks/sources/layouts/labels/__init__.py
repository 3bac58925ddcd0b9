"""The layouts that give rows their classes."""
