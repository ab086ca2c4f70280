"""Camera pose estimation and orthorectification over flat ground, from photo tags and feature matches."""
