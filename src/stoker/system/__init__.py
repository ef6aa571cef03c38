"""The only code that reads /proc, cgroups and NVML or calls libc."""
