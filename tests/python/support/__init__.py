"""References, comparisons and cases that several test files share."""
