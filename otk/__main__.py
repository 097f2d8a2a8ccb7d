from otk.cli import main

main()
