from numbadcn.cli import main

raise SystemExit(main())
