"""Runs the command line from a checkout: python cli.py --help"""

from cutlass_gen.cli import main

if __name__ == "__main__":
    main()
