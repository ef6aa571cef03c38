"""Object stores: listing, fetching and the cache. Only the reader process runs this."""
