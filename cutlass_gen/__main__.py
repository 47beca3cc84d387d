from cutlass_gen.cli import main

main()
