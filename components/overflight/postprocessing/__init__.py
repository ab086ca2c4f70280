"""Repair of road and water in a mask: morphological filters, small component removal and gap bridging."""
