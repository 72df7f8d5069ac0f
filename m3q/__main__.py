from m3q.cli.app import main

main()
