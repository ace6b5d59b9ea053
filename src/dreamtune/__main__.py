from dreamtune.cli import main

main()
