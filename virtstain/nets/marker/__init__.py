"""The marker family: a marker branch says where the marker is, and a painter what it looks like."""
