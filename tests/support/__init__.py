"""What tests of several folders share: slow oracles, comparisons with them, and programs to run them on."""
