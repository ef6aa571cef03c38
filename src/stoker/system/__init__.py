"""The only code that reads /proc and cgroups or calls libc."""
