"""Every use of Ray that has no public call. There is a file for each library, so that none imports another."""
