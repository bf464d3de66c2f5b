from numbadcn._cli import main

raise SystemExit(main())
