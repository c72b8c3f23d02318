"""What every part shares: errors, addresses, events, terms and a few small tools."""
