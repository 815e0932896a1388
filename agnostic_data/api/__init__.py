"""What users hold and call. Each class here checks its arguments, and hands the work to the packages below."""
