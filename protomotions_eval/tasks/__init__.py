"""Camera tasks on top of a tracker."""
