"""Training the marker family: the marker branch from labels, then the painter from unpaired IHC."""
