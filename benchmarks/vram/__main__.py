from benchmarks.vram.table import main

if __name__ == "__main__":
    main()
