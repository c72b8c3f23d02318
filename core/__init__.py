"""What every part shares: errors, addresses, events, terms and the back-off."""
