from virtstain.cli.app import main

main()
