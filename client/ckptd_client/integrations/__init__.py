"""ckptd inside training frameworks: a folder or file for each, which alone imports that framework.

It may import `convert`, the public calls and below.
"""
