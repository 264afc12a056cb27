from swath_cli.main import main

main()
