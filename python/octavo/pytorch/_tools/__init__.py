"""Level 5: tools that tell what runs, and how well."""
