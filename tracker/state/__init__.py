"""The journal, which lets a job outlive its tracker."""
