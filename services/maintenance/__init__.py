"""Operations that scan the whole store: export, rebuild, restore and verify."""
