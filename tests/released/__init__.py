"""What each release offered. These files are only ever added to: editing one would hide a break."""
